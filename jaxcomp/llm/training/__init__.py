"""The work of `compress`: prunes, quantizes and retrains a model, with the float one as teacher."""
