from jaxdecode.native import library


def vector_widths():
    """In bits, those builds of the passes that this CPU runs."""
    found = set()
    for most in (128, 256, 512):
        library.limit_vector_bits(most)
        found.add(library.vector_bits())
    return sorted(found)
