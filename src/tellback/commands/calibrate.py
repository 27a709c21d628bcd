"""`tellback calibrate`, whose work is CRAI's own."""

from tellback.tasks.registry import calibrate as calibrate
