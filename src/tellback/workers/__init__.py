"""Who answers requests: this process, the ranks of torchrun, or Ray actors."""
