"""Methods that tellback adds to vLLM's workers, through the argument `worker_extension_cls`."""

from typing import Any


class WorkerExtension:
    model_runner: Any  # of the worker, which inherits from this class

    def refresh_tied_head(self) -> None:
        """Rebuilds the repacked copy of the output head that vLLM uses on a CPU. In some versions a
        reload leaves that copy stale if the head is tied to the embeddings."""
        for name, layer in self.model_runner.get_model().named_modules():
            if "lm_head" in name and "cpu_linear" in vars(layer):
                layer.quant_method.process_weights_after_loading(layer)

    def list_skipped_lora_layers(self, adapter_id: int) -> list[str]:
        """Lists the layers of a loaded adapter that this worker does not apply.

        vLLM skips them without an error, as it does with the vision tower of some families.
        """
        manager = self.model_runner.get_model().lora_manager
        layers = manager.get_adapter(adapter_id).loras
        # A layer of experts is applied as a whole, under the name that ends in "experts".
        names = {"".join(name.partition(".experts")[:2]) for name in layers}
        return sorted(names - manager.modules.keys())
