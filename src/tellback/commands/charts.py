"""`tellback charts`, whose work is EncQA's own."""

from tellback.tasks.registry import charts as charts
