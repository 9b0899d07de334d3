"""The plug-in that lets vLLM serve a compressed checkpoint."""


def register() -> None:
    """Make the format known to vLLM, which calls this through an entry point in each of its processes."""
    import blrinfer.integrations.vllm.config  # noqa: F401
