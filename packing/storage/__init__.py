"""Files on a local disk or in object storage, the retry policy for them, and the lock on a folder."""
