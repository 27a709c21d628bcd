"""The packed loop against transformers' own `generate`. They use a GPU if there is one."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from torch.overrides import TorchFunctionMode

from support import tiny
from support.packing import (
    DEVICE,
    SMALL,
    finished,
    largest_error,
    packed,
    plain,
    questions,
    scheduler_of,
)
from tellback.models.packed import attention, cache, decode, device, support
from tellback.models.packed.decode import DecodeRules, LogitsNotFiniteError, Sampler, choose_tokens
from tellback.models.packed.drafts import Drafter
from tellback.models.packed.network import Network
from tellback.models.packed.scheduler import run_steps
from tellback.models.packed.tree import PrefixTree
from tellback.models.packed.twin import can_build_twin


def model_of(family="llama", **settings):
    return tiny.text_network(family, **settings)[0].to(DEVICE)


def rows_through(module):
    counts = []
    module.register_forward_pre_hook(lambda _, given: counts.append(given[0].shape[-2]))
    return counts


def test_a_tree_holds_each_shared_token_once():
    prompts = [[1, 2, 4, 7], [1, 2, 3], [1, 2], [5], [1, 2, 4, 6]]
    tree = PrefixTree(prompts)
    tokens = tree.gather_per_node(list(map(np.array, prompts)))
    assert tokens.tolist() == [1, 2, 2, 3, 4, 6, 7, 5]  # a prompt's last token is its own
    held = [tokens[(tree.first <= rank) & (rank < tree.last)].tolist() for rank in range(5)]
    assert held == sorted(prompts)


@pytest.mark.parametrize("family", support.TEXT_FAMILIES)
def test_every_text_family(family):
    """Sliding windows are 8 tokens, so shorter than every prompt."""
    model, groups = model_of(family), questions(captions=(19, 0), each=3)
    assert packed(model, groups, tokens=3) == plain(model, groups, tokens=3)
    assert largest_error(model, groups) < 1e-3


def test_gemma_2s_cap_on_attention_applies():
    model = model_of("gemma2", attn_logit_softcapping=0.1)
    model.set_attn_implementation("eager")
    assert largest_error(model, questions()) < 1e-3


@pytest.mark.parametrize(
    ("family", "seed"), [("llama", 0), ("gemma3_text", 1), ("qwen3_5_text", 0)]
)
def test_replies_that_end_unevenly_and_outgrow_their_lanes(family, seed, monkeypatch):
    monkeypatch.setattr(cache, "MIN_LANE_CAPACITY", 16)
    groups = [
        group[: 1 + i % 3] for i, group in enumerate(questions(seed, (0, 3, 40, 1, 2, 5, 9) * 2))
    ]
    groups += [[[21], [22, 23]], [groups[0][0]] * 2, [groups[0][0][:5], groups[0][0]]]
    model, rules = model_of(family), {"tokens": 30, "endings": range(0, 2000, 9)}
    expected = plain(model, groups, **rules, repetition_penalty=0.8)
    assert len({len(reply) for group in expected for reply in group}) > 8
    sizes = replace(SMALL, groups=(12, 4)[seed], step=(200, 23)[seed])
    assert packed(model, groups, **rules, sizes=sizes, repetition_penalty=0.8) == expected


@pytest.mark.parametrize(
    ("text", "room", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2, 3], 9, [4, 5, 6]),
        ([1, 2, 3, 4, 5, 6, 1, 2, 3], 1, [4]),
        ([1, 2, 3, 4, 5, 2, 3, 6, 1, 2, 3], 9, [4, 5, 2]),  # the longest match
        ([1, 2, 3, 1, 2, 4, 1, 2], 9, [4, 1]),  # the latest of equal ones
        ([1, 2, 3, 1], 9, [2]),
        ([1, 2, 3, 4], 9, []),
        ([7, 7, 7, 7, 7], 9, [7]),  # the text has no more
        ([*range(40), *range(20)], 99, list(range(20, 28))),
    ],
)
def test_a_draft_goes_on_from_an_earlier_match(text, room, draft):
    drafter, lanes = Drafter(3, 100), np.array([2, 0])
    drafter.begin(2, [*range(50, 99)])  # the lane's last text leaves no trace
    drafter.begin(2, text[:2])
    drafter.begin(0, None)
    drafter.extend(lanes, np.array([[*text[2:], -1], [*text[2:], -1]]))
    drafted = drafter.propose(lanes, np.array([room, 9]))
    assert [row[row >= 0].tolist() for row in drafted] == [draft, []]


def test_each_steps_log_probabilities_are_the_models_own(monkeypatch):
    model, groups = model_of(), [*(group[:1] for group in questions()), *questions(1, (5,))]
    drafting(monkeypatch, groups, plain(model, groups, tokens=12))
    for done in finished(model, groups, DecodeRules(12, frozenset(), top_logprobs=3)):
        for prompt, reply, steps in zip(
            done.group.tokens, done.replies, done.logprobs, strict=True
        ):
            logits = model(torch.tensor([prompt + reply[:-1]], device=DEVICE)).logits[0, -12:]
            for step, own in zip(steps, logits.log_softmax(1).tolist(), strict=True):
                assert step == pytest.approx({at: own[at] for at in np.argsort(own)[-3:]}, abs=1e-3)


def drafting(monkeypatch, groups, replies):
    """Drafts are the right replies, with every third to seventh token wrong."""
    truth = [[*g[0], *r[0], *[5] * 8] for g, r in zip(groups, replies, strict=True) if len(g) == 1]
    rng = np.random.default_rng(0)

    class ScriptedDrafter:
        def __init__(self, _lanes, tokens_in_a_step):
            self.is_enabled, self.texts = tokens_in_a_step > 0, {}

        def begin(self, lane, prompt):
            self.texts[lane] = list(prompt) if prompt and self.is_enabled else []

        def extend(self, lanes, tokens):
            for lane, row in zip(lanes, tokens, strict=True):
                if self.texts[lane]:
                    self.texts[lane] += row[row >= 0].tolist()

        def propose(self, lanes, room):
            drafts = np.full((len(lanes), 8), -1)
            for row, lane, most in zip(drafts, lanes, room, strict=True):
                if so_far := self.texts[lane]:
                    rest = next(t[len(so_far) :] for t in truth if t[: len(so_far)] == so_far)
                    row[:], row[rng.integers(2, 7)], row[most:] = rest[:8], 3, -1
            return drafts

    monkeypatch.setattr(decode, "Drafter", ScriptedDrafter)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "gpt_oss", "qwen3_5_text"])
def test_right_and_wrong_drafts_leave_the_replies_as_they_are(family, monkeypatch):
    monkeypatch.setattr(cache, "MIN_LANE_CAPACITY", 16)
    groups = [
        group[: 2 if i == 2 else 1] for i, group in enumerate(questions(0, (0, 3, 40, 1, 2, 9)))
    ]
    model, rules = model_of(family), {"tokens": 30, "endings": range(0, 2000, 29)}
    expected = plain(model, groups, **rules)
    steps = rows_through(model.lm_head)
    assert packed(model, groups, **rules, sizes=replace(SMALL, groups=1, drafts=0)) == expected
    without = len(steps)
    drafting(monkeypatch, groups, expected)
    assert packed(model, groups, **rules, sizes=replace(SMALL, groups=1)) == expected
    assert (len(steps) - without < 0.7 * without) == (family != "qwen3_5_text")  # a hybrid has none
    assert packed(model, groups, **rules) == expected


def test_drafts_leave_samples_as_they_are(monkeypatch):
    model, groups = model_of(), questions(each=1)
    rules = {"tokens": 20, "sampler": Sampler(1.0, top_k=50), "seeds": [[1], [2], [3]]}
    expected = packed(model, groups, **rules, sizes=replace(SMALL, drafts=0))
    drafting(monkeypatch, groups, expected)
    assert packed(model, groups, **rules) == expected


def test_a_reply_that_repeats_itself_takes_fewer_steps():
    model, groups = model_of(), [[[20, 21, 22]]]
    for layer in model.model.layers:  # so a token depends only on the one before it
        layer.self_attn.o_proj.weight.data.zero_()
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.lm_head.out_features, device=DEVICE))
    model.lm_head.bias.data[20:30] = 1000
    expected = plain(model, groups, tokens=100)
    steps = rows_through(model.lm_head)
    assert packed(model, groups, tokens=100) == expected
    assert len(steps) < 60


@pytest.mark.parametrize(("family", "system_messages"), [("llama", 1), ("qwen3_5_text", 2)])
def test_shared_tokens_are_computed_once(family, system_messages):
    system, captions = list(range(20, 30)), [list(range(100, 130)), list(range(200, 220))]
    groups = [[[*system, *caption, 300 + i, 7, 8] for i in range(5)] for caption in captions]
    model = model_of(family)
    first, last = (rows_through(model.model.layers[at].mlp) for at in (0, -1))
    packed(model, groups, tokens=1, sizes=replace(SMALL, step=1000))
    assert sum(first) == 10 * system_messages + 30 + 20 + 10 * 3
    assert sum(last) == 10


def test_a_long_prompt_does_not_lengthen_what_short_ones_read(monkeypatch):
    read, kernel = [], attention.scaled_dot_product_attention

    def counting(queries, keys, *others, **options):
        read.append(keys.shape[0] * keys.shape[2])
        return kernel(queries, keys, *others, **options)

    groups = [[[20 + i] * (2000 if i == 5 else 100)] for i in range(16)]
    network = Network(model_of(num_hidden_layers=1))
    scheduler = scheduler_of(
        network, groups, DecodeRules(3, frozenset()), replace(SMALL, groups=16, step=9999)
    )
    with torch.inference_mode():
        scheduler.process_logits(step := scheduler.schedule(), network.logits(step))
        monkeypatch.setattr(attention, "scaled_dot_product_attention", counting)
        network.logits(scheduler.schedule())
    assert 3500 < sum(read) < 1.1 * (2000 + 15 * 100) + 16 * 16


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__] += 1
        return function(*args, **kwargs or {})


def test_a_decode_step_fetches_once_and_costs_the_same_calls_for_any_number_of_replies():
    def calls_in_a_step(count):
        network = Network(model_of())
        rules = DecodeRules(9, frozenset(), 1.1, Sampler(0.7, top_k=20, top_p=0.9))
        sizes = replace(SMALL, groups=count, step=9999)
        scheduler = scheduler_of(network, [[[20 + i] * 30] for i in range(count)], rules, sizes)
        with torch.inference_mode():
            scheduler.process_logits(step := scheduler.schedule(), network.logits(step))
            with Calls() as calls:
                scheduler.process_logits(step := scheduler.schedule(), network.logits(step))
        return calls.names

    few = calls_in_a_step(3)
    assert few == calls_in_a_step(40)
    waiting = ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__")
    assert {name: few[name] for name in waiting if few[name]} == {"cpu": 1}


@pytest.mark.parametrize(
    "rules",
    [{}, {"repetition_penalty": 1.3}, {"sampler": Sampler(0.7, top_k=5, top_p=0.9, min_p=0.1)}],
)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_one_logit_that_is_not_finite_ends_the_loop(rules, fault):
    model, groups = model_of(), [[[20 + i] * (9 - i)] for i in range(3)]
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.lm_head.out_features, device=DEVICE))
    model.lm_head.bias.data[5] = -torch.inf  # which only rules a token out
    assert len(packed(model, groups, **rules)) == 3
    model.lm_head.bias.data[500] = fault
    with pytest.raises(LogitsNotFiniteError):
        packed(model, groups, **rules)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (Sampler(1.0), [40, 30, 15, 10, 5]),
        (Sampler(0.5), [1600, 900, 225, 100, 25]),
        (Sampler(1.0, top_k=2), [40, 30]),
        (Sampler(1.0, top_p=0.8), [40, 30, 15]),
        (Sampler(1.0, min_p=0.2), [40, 30, 15, 10]),
    ],
)
@pytest.mark.parametrize("varying", ["seeds", "depths"])
def test_samples_follow_the_probabilities(settings, weights, varying):
    logits = torch.tensor([[0.4, 0.3, 0.15, 0.1, 0.05]], device=DEVICE).log().expand(20_000, -1)
    counting = torch.arange(20_000, device=DEVICE)
    places = {"seeds": counting * 0 + 7, "depths": counting * 0 + 7, varying: counting}
    chosen = choose_tokens(
        logits, DecodeRules(1, frozenset(), sampler=settings), torch.empty(0), **places
    )
    counts = chosen.bincount().cpu().numpy()
    assert len(counts) == len(weights)
    assert chisquare(counts, np.array(weights) * 20_000 / sum(weights)).pvalue > 0.001


def test_the_callers_model_is_never_changed():
    def state(model):
        modules = [
            (name, id(module), sorted(vars(module))) for name, module in model.named_modules()
        ]
        weights = {name: weight.tolist() for name, weight in model.state_dict().items()}
        return modules, weights, model.config.to_dict(), model.config._attn_implementation

    model, groups = model_of("qwen3_5_text"), questions()
    expected, before = plain(model, groups[:1]), state(model)
    network = Network(model)
    steps = run_steps(network, scheduler_of(network, groups, DecodeRules(5, frozenset())))
    next(steps)  # it stops in the middle of the run
    assert state(model) == before
    assert plain(model, groups[:1]) == expected


def test_a_device_maps_hooks_an_adapter_and_a_users_hook_all_apply():
    model, groups = model_of("qwen2"), questions()
    lora = LoraConfig(target_modules=["q_proj", "up_proj", "o_proj"], init_lora_weights=False)
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, output: -output)
    dispatch_model(model, {"model": DEVICE, "lm_head": DEVICE}, force_hooks=True)
    adapted = get_peft_model(model, lora).eval()
    assert can_build_twin(adapted)
    assert packed(adapted, groups) == plain(adapted, groups)


def test_a_forward_that_leads_back_to_the_model_bars_packing():
    model = model_of()
    usual = model.model.forward
    model.model.forward = lambda *given, **named: usual(*given, **named)
    assert not can_build_twin(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *((family, {}) for family in ("qwen2", "gemma3_text", "qwen3_5_text", "qwen3_moe")),
        ("qwen2", {"head_dim": 128, "num_attention_heads": 14}),  # a GPU picks kernels by these
    ],
)
def test_16_bit_types_are_as_close_to_float32_as_on_the_stock_path(family, shape, dtype):
    narrow, groups = model_of(family, initializer_range=0.1, **shape).to(dtype), questions()
    wide = model_of(family, initializer_range=0.1, **shape).to(dtype).float()
    ids = torch.tensor(groups[0][:1], device=DEVICE)
    with torch.no_grad():
        rounding = float((narrow(ids).logits.float() - wide(ids).logits).abs().max())
    assert largest_error(narrow, groups, reference=wide) < 2 * rounding
    assert len(packed(narrow, groups)[0][0]) == 5


@pytest.mark.skipif(not device.IS_X86, reason="these kernels are for x86")
@pytest.mark.parametrize("kind", [device.MklLinear, device.OneDnnLinear])
@torch.inference_mode()
def test_a_laid_out_layer_serves_any_number_of_rows(kind):
    layer = torch.nn.Linear(576, 1000)
    fast = kind(layer)
    for rows in (1, 2, 7, 50, 333, 1024, 1100, 5000):
        hidden = torch.randn(1, 576, rows).mT  # and not contiguous
        assert torch.allclose(fast(hidden), layer(hidden), atol=1e-4)


@pytest.mark.parametrize("has_avx512", [False, True])
def test_the_kernels_for_other_makers_cpus(monkeypatch, has_avx512):
    monkeypatch.setattr(
        device, "CPU_CAPABILITIES", {"cpu_name": "AMD EPYC", "avx512_f": has_avx512}
    )
    assert largest_error(model_of("qwen2"), questions()) < 1e-3


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "deepseek_v3"])
def test_attention_as_products_gives_the_stock_replies(family, monkeypatch):
    monkeypatch.setattr(attention, "has_slow_fused_attention", lambda _: True)
    model, groups = model_of(family), questions(captions=(40, 0), each=17)
    sizes = replace(SMALL, groups=1, step=50, block=20)
    assert packed(model, groups, tokens=3, sizes=sizes) == plain(model, groups, tokens=3)


def test_a_large_bias_of_the_keys_does_not_blur_16_bit_scores(monkeypatch):
    monkeypatch.setattr(attention, "has_slow_fused_attention", lambda _: True)
    monkeypatch.setattr(attention, "is_16_bit_emulated", lambda _: False)
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 48, 64).bfloat16()
    queries[..., 0], keys[..., 0] = 40, 200  # every score is near 1,000, in steps of 4 or 8
    weights = (queries.double() @ keys[:, :33].double().mT / 8).softmax(-1)
    keys[:, 33:] = 0  # as padding is
    rows, slots = torch.zeros(2, 1, 3, 48, dtype=torch.int32)
    slots[0, 1, :33] = 1  # every row sees the first 33 slots
    layer = attention.Layer(0, scale=None, window=None, is_last=False)
    view, entries = attention.AttentionView(rows, slots), (keys[None], values[None])
    attended = view.attend(layer, queries.transpose(0, 1)[None], entries)[0].transpose(0, 1)
    assert (attended - weights @ values[:, :33].double()).abs().max() < 0.03


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_a_model_under_a_trainers_mixed_precision(family):
    model, groups = model_of(family, initializer_range=0.05), questions()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert largest_error(model, groups) < 0.05
        assert len(packed(model, groups)[0][0]) == 5
