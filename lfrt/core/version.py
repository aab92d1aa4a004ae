"""lfrt's version, in the lowest layer so that every other one may read it."""

VERSION = "0.3.0"
