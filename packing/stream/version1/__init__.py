"""Stream version 1, for the runs that began with it. Nothing here may change what it reads.

It plans from a sample which places of each source every window holds, and all sources share one shuffle buffer.
"""
