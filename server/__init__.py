"""The web pages, the JSON API, the live stream and the OTLP route."""
