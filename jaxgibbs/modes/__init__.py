"""Host code that finds and reports the modes of a posterior, and their masses, unless it is proved unimodal."""
