"""Model adapters behind one protocol, `Model`. May import `core`; each provider's SDK is imported on first use."""
