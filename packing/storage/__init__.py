"""Files on a local disk or in object storage, outages, and the lock on a folder."""
