"""The two logs, embedded and Kafka, and what both offer."""
