"""Number formats: learned quantizers and packed arrays."""
