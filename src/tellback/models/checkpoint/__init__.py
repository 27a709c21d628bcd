"""What is loaded: where a checkpoint is, and its processor, chat template and adapter."""
