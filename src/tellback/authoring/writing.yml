# Lies over a benchmark's captioning task, so that the writer sees the media as a captioner would.
description: null
doc_to_text: prompt
generation_defaults: null
