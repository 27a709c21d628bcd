import os


class _Platform:
    def is_sleep_mode_available(self):
        return "sleep_mode" not in os.environ.get("VLLM_STAND_IN_FAILS", "").split(",")


current_platform = _Platform()
