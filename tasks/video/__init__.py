"""Video caption fidelity: questions about a clip, answered from its caption."""
