"""Independent models: transformers' own, and a plain Ling."""

import json
from collections import namedtuple
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

Routing = namedtuple("Routing", "logits scores chosen own inputs")


def load_reference(folder):
    config = json.loads((folder / "config.json").read_text())
    return PlainLing(folder, config) if config["model_type"] == "bailing_moe" else Transformers(folder)


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


class Transformers:
    def __init__(self, folder):
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        has_vision = "vision_config" in json.loads((folder / "config.json").read_text())
        auto = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
        self.model = auto.from_pretrained(folder, dtype=torch.float32, **options)
        self.weights = dict(self.model.named_parameters())
        self._routing = []
        for name, module in self.model.named_modules():
            if name.endswith(("mlp.gate", "mlp.router", "block_sparse_moe.router")):
                module.register_forward_hook(self._note_routing)

    def _note_routing(self, router, inputs, outputs):
        rows = inputs[0].flatten(0, -2)
        logits = F.linear(rows, router.weight, getattr(router, "bias", None))
        scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(-1)
        [chosen] = [each for each in outputs if not each.is_floating_point()]
        self._routing.append(Routing(logits, scores, chosen, chosen, rows))

    def __call__(self, ids, routes=None):
        """Logits, and each MoE layer's routing."""
        self._routing = []
        with nullcontext() if routes is None else mock.patch("torch.topk", partial(self._replay, routes, torch.topk)):
            return self.model(ids[None]).logits[0], self._routing

    def _replay(self, routes, topk, scores, k, **options):
        """Overrules a router's last `torch.topk`, so that transformers' own code still makes the gates."""
        if k != routes.shape[-1]:  # It is choosing groups of experts.
            return topk(scores, k, **options)
        chosen = torch.tensor(routes[:, len(self._routing)].copy()).long()
        return scores.gather(-1, chosen), chosen


class PlainLing:
    """Ling-lite and Ling 2, from the formulas."""

    def __init__(self, folder, config):
        self.config = config
        self.weights = {name: tensor.float().requires_grad_() for name, tensor in stored_tensors(folder).items()}

    def __call__(self, ids, routes=None):
        """`routes[token, MoE layer]` overrules the routers' choice."""
        x, routing, self._routes = self.weights["model.word_embeddings.weight"][ids], [], routes
        for layer in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{layer}."
            x = x + self._attention(self._norm(x, at + "input_layernorm"), at + "attention.")
            normed = self._norm(x, at + "post_attention_layernorm")
            dense = layer < self.config["first_k_dense_replace"]
            x = x + (self._mlp(normed, at + "mlp.") if dense else self._moe(normed, at + "mlp.", routing))
        head = self.weights["lm_head.weight"]
        if self.config.get("norm_head"):
            head = head / (head.norm(dim=0, keepdim=True).detach() + 1e-7)
        return self._norm(x, "model.norm") @ head.T, routing

    def _norm(self, x, name):
        return (
            x
            / (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()
            * self.weights[name + ".weight"]
        )

    def _linear(self, x, name):
        return x @ self.weights[name + ".weight"].T + self.weights.get(name + ".bias", 0)

    def _mlp(self, x, at):
        return self._linear(
            F.silu(self._linear(x, at + "gate_proj")) * self._linear(x, at + "up_proj"), at + "down_proj"
        )

    def _rope(self, x):
        half = int(x.shape[-1] * self.config.get("partial_rotary_factor", 1)) // 2
        angles = torch.arange(len(x))[:, None, None] * self.config["rope_theta"] ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def _attention(self, x, at):
        heads, kv_heads, size = (self.config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
        q, k, v = self._linear(x, at + "query_key_value").view(len(x), -1, size).split([heads, kv_heads, kv_heads], 1)
        if self.config.get("use_qk_norm"):
            q, k = self._norm(q, at + "query_layernorm"), self._norm(k, at + "key_layernorm")
        partner = torch.arange(heads) // (heads // kv_heads)
        scores = torch.einsum("ihd,jhd->hij", self._rope(q), self._rope(k)[:, partner]) / size**0.5
        weights = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
        return self._linear(torch.einsum("hij,jhd->ihd", weights, v[:, partner]).flatten(1), at + "dense")

    def _moe(self, x, at, routing):
        config, logits = self.config, self._linear(x, at + "gate")
        if "n_group" in config:
            scores = logits.sigmoid()
            chosen = torch.tensor([*map(self._choose, (scores + self.weights[at + "gate.expert_bias"]).tolist())])
        else:
            scores = logits.softmax(-1)
            chosen = scores.topk(config["num_experts_per_tok"]).indices
        own, chosen = chosen, chosen if self._routes is None else torch.tensor(self._routes[:, len(routing)]).long()
        routing.append(Routing(logits, scores, chosen, own, x))
        gates = scores * F.one_hot(chosen, config["num_experts"]).sum(1)
        gates = gates / gates.sum(-1, keepdim=True) if config["norm_topk_prob"] else gates
        gates = gates * config.get("routed_scaling_factor", 1)
        gate, up, down = (
            torch.stack([self.weights[f"{at}experts.{e}.{part}_proj.weight"] for e in range(config["num_experts"])])
            for part in ("gate", "up", "down")
        )
        every_expert = (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT
        return torch.einsum("te,eth->th", gates, every_expert) + self._mlp(x, at + "shared_experts.")

    def _choose(self, biased):
        size = len(biased) // self.config["n_group"]
        groups = [range(start, start + size) for start in range(0, len(biased), size)]
        groups.sort(key=lambda group: -sum(sorted(biased[e] for e in group)[-2:]))
        allowed = [e for group in groups[: self.config["topk_group"]] for e in group]
        return sorted(allowed, key=lambda e: -biased[e])[: self.config["num_experts_per_tok"]]


def response_distributions(model, prompt, response, temperature=1.0, routes=None):
    """Log-probs of the response's tokens, the entropies there, and the routing of every token that was fed."""
    logits, routing = model(torch.tensor([*prompt, *response[:-1]]).long(), routes)
    logprobs = (logits[len(prompt) - 1 :] / temperature).log_softmax(-1)
    return logprobs[range(len(response)), list(response)], -(logprobs.exp() * logprobs).sum(-1), routing


@torch.no_grad()
def response_logprobs(model, prompt, response, temperature=1.0):
    return response_distributions(model, prompt, response, temperature)[0].numpy()


def routes_of(routing):
    """`[tokens, MoE layers, top_k]`"""
    return torch.stack([layer.chosen for layer in routing], 1).numpy()
