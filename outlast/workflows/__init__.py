"""The one workflow. It may import `core` and temporalio, and must stay deterministic."""
