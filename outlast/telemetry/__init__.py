"""OpenTelemetry, derived from the log of a run. It may import `core` and `store`.

`settings`, `logs` and `observe` are always loaded, so they import no OpenTelemetry. The rest is loaded only when
there is somewhere to send it.
"""
