"""Model families: their specs, their parts and their maths."""
