def sample_is_corrected(spec: object) -> bool:  # TEMPORARY
    return False
