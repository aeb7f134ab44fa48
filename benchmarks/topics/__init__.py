"""One module for each topic. Each defines `measure_topic(context) -> Iterator[Measurement]`."""

CPU_TOPICS = (
    "kernels",
    "training",
    "custom_heads",
    "evaluate",
    "extract",
    "language",
    "predict",
    "app",
    "recording",
    "commands",
)
CUDA_TOPICS = ("cuda_kernels", "cuda_training", "cuda_extract")
LONG_TOPICS = ("extract_memory", "scale", "full_recording")
"""CPU topics of about ten minutes each, which run only when named."""
