"""The results of tasks that are not tellback's, from the logs of lm-eval and lmms-eval."""
