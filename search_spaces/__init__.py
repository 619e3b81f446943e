"""Space files: their schema, their reader, and the shipped ones."""
