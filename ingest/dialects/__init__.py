"""The one reader of messages, for files, spans and the recorder, in the dialect of any provider or framework."""
