"""OpenTelemetry: OTLP requests, spans as events, and a trace's spans as an episode."""
