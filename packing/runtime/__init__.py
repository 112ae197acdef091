"""All that touches Ray: finding or starting a cluster, the data pipeline, the feeder, and the Ray Train job."""
