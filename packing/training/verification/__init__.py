"""The work behind `packing verify`: a pack against its documents one by one, and a try of every worker."""
