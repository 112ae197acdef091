# TEMPORARY: delete this folder once api/pack.py no longer imports it
