"""Runs one packed step through a model's own layers, with attention and recurrence redirected."""

from copy import deepcopy
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tellback.models.packed.attention import Layer, disable_cudnn_attention
from tellback.models.packed.decode import DecodePart
from tellback.models.packed.device import upload, use_cpu_kernels
from tellback.models.packed.fused import fuse_layers
from tellback.models.packed.prefill import PrefillPart
from tellback.models.packed.recurrent import is_recurrent_layer
from tellback.models.packed.twin import build_twin, replace_modules

_ATTENTION_NAME = "tellback_packed"
# In the last layer, a row whose logits are not wanted needs nothing but its keys and values.
_ONLY_FOR_LOGITS = ("q_proj", "o_proj", "mlp", "feed_forward", "block_sparse_moe")


class ForwardPass:
    """One step: the tokens of many sequences in one row, divided into parts."""

    def __init__(self, replies: DecodePart | None, prompts: list[PrefillPart]) -> None:
        """Concatenates the decode and prefill tokens and positions into one input sequence."""
        self.replies, self.prompts = replies, prompts
        parts: list[DecodePart | PrefillPart] = [replies, *prompts] if replies else [*prompts]
        bounds = pairwise([0, *accumulate(len(part.tokens) for part in parts)])
        self._parts = [(part, slice(*ends)) for part, ends in zip(parts, bounds, strict=True)]
        self.tokens = torch.cat([part.tokens for part in parts])
        axes = max(len(part.positions) for part in parts)  # text is alike on every axis
        self.positions = torch.cat([part.positions.expand(axes, -1) for part in parts], dim=1)
        wanted = np.concatenate([part.wanted + rows.start for part, rows in self._parts])
        self.wanted_count = len(wanted)
        # The rows whose logits are needed. Not every layer can take none, so there is always one.
        self.wanted = upload(wanted if len(wanted) else np.zeros(1, np.int64), self.tokens.device)

    def collect_images(self) -> tuple[Tensor, Tensor] | None:
        """Returns the step's rows that hold image tokens, with their features, or None."""
        numbers, features = [], []
        for part, rows in self._parts:
            if isinstance(part, PrefillPart) and (images := part.collect_images()):
                numbers.append(images[0] + rows.start)
                features.append(images[1])
        if not numbers:
            return None
        return upload(np.concatenate(numbers), self.tokens.device), torch.cat(features)

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Computes one layer's attention, from heads × rows × width to rows × heads × width."""
        queries = queries.transpose(0, 1)
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        for part, rows in self._parts:
            part.attend(layer, queries[rows], (keys[:, rows], values[:, rows]), output[rows])
        return output

    def run_recurrent_layer(self, layer: Any, hidden: Tensor) -> Tensor:
        """Runs a recurrent layer on each decode or prefill part, and joins the outputs."""
        outputs = [part.run_recurrent_layer(layer, hidden[rows]) for part, rows in self._parts]
        return torch.cat(outputs)


class Network:
    def __init__(self, model: Any) -> None:
        """Builds a weight-sharing copy of the model, with fused layers and packed attention."""
        self.model = build_twin(model.get_base_model() if hasattr(model, "peft_type") else model)
        self._decoder = self.model.get_decoder()
        self._has_vision = hasattr(self.model, "get_image_features")
        self.device: torch.device = self.model.get_input_embeddings().weight.device
        self._text_config = self.model.config.get_text_config()
        self.is_recurrent = any(map(is_recurrent_layer, self._decoder.modules()))
        self.step: ForwardPass
        self.layers: dict[int, Layer] = {}  # those with attention, once they have run
        use_cpu_kernels(self.model)
        fuse_layers(self.model, _attend)
        self._redirect_to_step()
        self._narrow_last_layer()
        head = self.model.get_output_embeddings()
        replace_modules(
            self.model, lambda module: _WantedRowsHead(module, self) if module is head else None
        )

    def _redirect_to_step(self) -> None:
        """Makes attention and recurrent layers delegate to the current step."""
        config = deepcopy(self._text_config)
        config._attn_implementation = _ATTENTION_NAME
        for module in (self._decoder if self._has_vision else self.model).modules():
            if isinstance(vars(module).get("config"), type(config)):
                module.config = config
            vars(module)["packed_network"] = self
        replace_modules(
            self._decoder,
            lambda module: _RecurrentProxy(module, self) if is_recurrent_layer(module) else None,
        )

    def _narrow_last_layer(self) -> None:
        """Makes the last layer compute only the rows whose logits are wanted."""
        last = getattr(self._decoder, "layers", [nn.Identity()])[-1]
        for parent in (last, getattr(last, "self_attn", None) or last):
            for name in parent._modules.keys() & _ONLY_FOR_LOGITS:
                if (child := parent._modules[name]) and not isinstance(child, _WantedRowsOnly):
                    parent._modules[name] = _WantedRowsOnly(child, self)

    def describe_layer(self, index: int, options: dict[str, Any]) -> Layer:
        """Returns a layer's attention settings, from the config and transformers' call options."""
        config = self._text_config
        kinds = getattr(config, "layer_types", None)
        slides = not kinds or kinds[index] == "sliding_attention"
        return Layer(
            index,
            scale=options.get("scaling"),
            window=(getattr(config, "sliding_window", None) or None) if slides else None,
            is_last=index == config.num_hidden_layers - 1,
            # The releases of transformers that allow SDPA with a cap leave the cap out.
            softcap=None if config._attn_implementation == "sdpa" else options.get("softcap"),
            sinks=options.get("s_aux"),
        )

    def logits(self, step: ForwardPass) -> Tensor:
        """Runs one forward pass, and returns the logits at the positions that need a next token."""
        self.step = step
        try:
            with disable_cudnn_attention(self.device):
                if self._has_vision:
                    logits = self._forward_with_images(step)
                else:
                    inputs = {"input_ids": step.tokens[None], "position_ids": step.positions}
                    logits = self.model(**inputs, use_cache=False).logits[0]
        finally:
            del self.step
        return logits[: step.wanted_count].float()

    def _forward_with_images(self, step: ForwardPass) -> Tensor:
        """Returns a vision model's logits, with image features in place of the image tokens."""
        tokens, extras = step.tokens, {}
        if images := step.collect_images():  # the image token may lie beyond the table
            rows, features = images
            tokens = tokens.index_fill(0, rows, 0)
        embeddings = self.model.get_input_embeddings()(tokens)
        if images:
            first, *deeper = features.to(embeddings).unbind(1)
            embeddings[rows] = first
            if deeper:  # Qwen3-VL adds these after its first layers
                is_image = torch.zeros_like(tokens, dtype=torch.bool).index_fill(0, rows, 1)
                extras = {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": deeper}
        hidden = self._decoder(
            inputs_embeds=embeddings[None],
            position_ids=step.positions if len(step.positions) == 1 else step.positions[:, None],
            use_cache=False,
            **extras,
        ).last_hidden_state[0]
        logits: Tensor = self.model.get_output_embeddings()(hidden)
        return logits


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """Runs attention through the current step. transformers calls this as its attention kernel."""
    network: Network = module.packed_network
    if (layer := network.layers.get(module.layer_idx)) is None:
        layer = network.layers[module.layer_idx] = network.describe_layer(module.layer_idx, options)
    return network.step.attend(layer, query[0], key[0], value[0])[None], None


AttentionInterface.register(_ATTENTION_NAME, _attend)


class _RecurrentProxy(nn.Module):
    def __init__(self, layer: nn.Module, network: Network) -> None:
        """Keeps a model's recurrent layer, and the network that knows the current step."""
        super().__init__()
        self.layer, self._network = layer, network

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """Runs the wrapped recurrent layer with each packed sequence's own state."""
        return self._network.step.run_recurrent_layer(self.layer, hidden_states[0])[None]


class _WantedRowsHead(nn.Module):
    """The output head, run only on the rows whose logits are wanted."""

    def __init__(self, head: nn.Module, network: Network) -> None:
        super().__init__()
        self.head, self.weight, self._network = head, head.weight, network

    def forward(self, hidden: Tensor) -> Any:
        """Computes logits only at the positions that need a next token."""
        return self.head(hidden.index_select(-2, self._network.step.wanted.to(hidden.device)))


class _WantedRowsOnly(nn.Module):
    """Runs a row-wise module on the wanted rows, and leaves zeros in the others."""

    def __init__(self, inner: nn.Module, network: Network) -> None:
        super().__init__()
        self.inner, self._network = inner, network

    def forward(self, hidden: Tensor) -> Any:
        """Runs the module only at the positions that need logits, with zeros elsewhere."""
        step = self._network.step
        if not step.prompts:
            return self.inner(hidden)
        rows = step.wanted.to(hidden.device)
        output = self.inner(hidden.index_select(-2, rows))
        computed, *others = output if isinstance(output, tuple) else [output]
        whole = computed.new_zeros(*hidden.shape[:-1], computed.shape[-1])
        whole.index_copy_(-2, rows.to(computed.device), computed)
        return (whole, *others) if others else whole
