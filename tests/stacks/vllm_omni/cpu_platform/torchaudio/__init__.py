"""vLLM-Omni's server imports torchaudio for speech, and the one on PyPI needs CUDA."""
