"""What a study is built from, besides the names in `workbench` itself. docs/architecture.md lists them by use."""

from workbench.cases.case import Prompt, answers_text, check_prompt, group_rows, locate, prompt_text
from workbench.cases.examples import digest, example_text, read_examples
from workbench.cases.overlap import hashes, shared, sketch
from workbench.cases.reading import Cases
from workbench.cases.spacing import spaced
from workbench.cases.splits import MIN_RELATED_SETS, as_split, check_disjoint, related_sets, set_numbers, split_kept
from workbench.cases.tables import CASE_SUFFIXES
from workbench.cases.text import Text, names_a_path, read_text
from workbench.cases.variables import is_continuous, read_variable
from workbench.causal.activations import (
    any_sequences,
    as_prompts,
    iter_activations,
    read_sites,
    slot_means,
    token_activations,
)
from workbench.causal.additions import Adapter, Addition, NewWeights, Vector
from workbench.causal.attribution import Method, per_case_scores
from workbench.causal.edits import Edit, Origin
from workbench.causal.gradients import batch_gradients
from workbench.causal.patching import DIRECTIONS, Direction, counterfactual, with_tokens
from workbench.causal.projections import QKV, find_projections
from workbench.causal.relp import frozen_norms
from workbench.causal.unit_weights import output_weights, scaled_weights
from workbench.causal.units import Unit, UnitIndex, by_site, check_units
from workbench.hooks.hooks import Hook, edits_in, without_hooks
from workbench.hooks.layout import TokenLayout, hooks_in, mix_bits
from workbench.hooks.points import project_by_expert
from workbench.hooks.positions import Positions
from workbench.measure.answer_places import move_to_answers, move_to_word
from workbench.measure.answers import END
from workbench.measure.asking import evaluate_cases
from workbench.measure.continuations import ContinuationTask, followed_by, text_task, token_log_probs
from workbench.measure.divergence import divergences, kl, same_vocabulary
from workbench.measure.intervals import Estimate, bootstrap_change, bootstrap_rate, sign_test, success_rate
from workbench.measure.margins import MarginTask
from workbench.measure.perplexity import perplexity_of
from workbench.measure.replies.words import Searchable, fold
from workbench.measure.scoring import score_task
from workbench.measure.slots import Slots, check_positions, describe_slot, node_slots
from workbench.measure.windows import in_pieces, spans, take, text_windows
from workbench.model.families import Anatomy, matrix
from workbench.model.hooking import are_active, edits_reach_text, has_foreign_hooks, hooked
from workbench.model.hub import model_class
from workbench.model.load import ModelSource, as_model, by_name
from workbench.model.memory import check_room, free_bytes
from workbench.model.model import check_model
from workbench.model.saving import check_destination, save_model, source_name, to_save
from workbench.model.shards import ModelFiles
from workbench.model.side_models import load_side_model
from workbench.model.sites import layers_with, site_name
from workbench.model.structure import Kind
from workbench.model.templates import render_chat
from workbench.model.tokens import Located, whole_characters
from workbench.model.weights import (
    attach_report,
    block_linears,
    build_model,
    check_stock_weights,
    config_text,
    copy_model,
    fingerprint,
    is_tied,
    iter_state,
    iter_weights,
    record_step,
    sparse_weights,
)
from workbench.running import runner
from workbench.running.arithmetic import cross_products, float32_head, without_autocast
from workbench.running.decoding import Stepper, decode, draw_tokens, end_tokens
from workbench.running.packing import Batch, Tokens, common_prefix, shared_length
from workbench.running.streams import Streams
from workbench.running.workers import add_up, deferred_interrupts, divisible, in_parts
from workbench.support.errors import (
    check_choice,
    check_choices,
    check_count,
    check_number,
    check_probability,
    check_seed,
    did_you_mean,
    naming,
)
from workbench.support.figures import (
    BLUE,
    DIVERGING,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    SHADES,
    apply_style,
    curves,
    distinct_labels,
    draw,
    error_bars,
    interval_bars,
    label,
    named_ticks,
    token_ticks,
    visible,
)
from workbench.support.formats import Format, Schema, check_same_run
from workbench.support.progress import progress, say
from workbench.support.results import ByModel, ListResult, Result, Serialisable, table
from workbench.support.storage import (
    PathLike,
    as_path,
    atomic_write,
    cache_folder,
    check_space,
    check_writable,
    is_disk_error,
    shareable_names,
    write_json,
)
from workbench.support.tensors import (
    check_finite,
    check_gradients,
    differ,
    hash_tensors,
    in_float64,
    is_out_of_memory,
    replaced,
    to_numpy,
)
from workbench.training.checkpoints import Checkpoint, Header
from workbench.training.examples import ExampleTask
from workbench.training.loop import Diverged, Validation, fit, schedule
from workbench.training.losses import backpropagate, cross_entropy_slopes, next_token_loss
from workbench.training.runs import FinetuningRecipe, FinetuningRun
from workbench.training.sophia import Sophia
from workbench.training.trainable import TrainableCopy
from workbench.training.trainer import Trainer, check_rate, check_room_to_train, default_rate

__all__ = [
    "BLUE",
    "CASE_SUFFIXES",
    "DIRECTIONS",
    "DIVERGING",
    "END",
    "GREEN",
    "GREY",
    "MIN_RELATED_SETS",
    "ORANGE",
    "PALETTE",
    "QKV",
    "SHADES",
    "Adapter",
    "Addition",
    "Anatomy",
    "Batch",
    "ByModel",
    "Cases",
    "Checkpoint",
    "ContinuationTask",
    "Direction",
    "Diverged",
    "Edit",
    "Estimate",
    "ExampleTask",
    "FinetuningRecipe",
    "FinetuningRun",
    "Format",
    "Header",
    "Hook",
    "Kind",
    "ListResult",
    "Located",
    "MarginTask",
    "Method",
    "ModelFiles",
    "ModelSource",
    "NewWeights",
    "Origin",
    "PathLike",
    "Positions",
    "Prompt",
    "Result",
    "Schema",
    "Searchable",
    "Serialisable",
    "Slots",
    "Sophia",
    "Stepper",
    "Streams",
    "Text",
    "TokenLayout",
    "Tokens",
    "TrainableCopy",
    "Trainer",
    "Unit",
    "UnitIndex",
    "Validation",
    "Vector",
    "add_up",
    "answers_text",
    "any_sequences",
    "apply_style",
    "are_active",
    "as_model",
    "as_path",
    "as_prompts",
    "as_split",
    "atomic_write",
    "attach_report",
    "backpropagate",
    "batch_gradients",
    "block_linears",
    "bootstrap_change",
    "bootstrap_rate",
    "build_model",
    "by_name",
    "by_site",
    "cache_folder",
    "check_choice",
    "check_choices",
    "check_count",
    "check_destination",
    "check_disjoint",
    "check_finite",
    "check_gradients",
    "check_model",
    "check_number",
    "check_positions",
    "check_probability",
    "check_prompt",
    "check_rate",
    "check_room",
    "check_room_to_train",
    "check_same_run",
    "check_seed",
    "check_space",
    "check_stock_weights",
    "check_units",
    "check_writable",
    "common_prefix",
    "config_text",
    "copy_model",
    "counterfactual",
    "cross_entropy_slopes",
    "cross_products",
    "curves",
    "decode",
    "default_rate",
    "deferred_interrupts",
    "describe_slot",
    "did_you_mean",
    "differ",
    "digest",
    "distinct_labels",
    "divergences",
    "divisible",
    "draw",
    "draw_tokens",
    "edits_in",
    "edits_reach_text",
    "end_tokens",
    "error_bars",
    "evaluate_cases",
    "example_text",
    "find_projections",
    "fingerprint",
    "fit",
    "float32_head",
    "fold",
    "followed_by",
    "free_bytes",
    "frozen_norms",
    "group_rows",
    "has_foreign_hooks",
    "hash_tensors",
    "hashes",
    "hooked",
    "hooks_in",
    "in_float64",
    "in_parts",
    "in_pieces",
    "interval_bars",
    "is_continuous",
    "is_disk_error",
    "is_out_of_memory",
    "is_tied",
    "iter_activations",
    "iter_state",
    "iter_weights",
    "kl",
    "label",
    "layers_with",
    "load_side_model",
    "locate",
    "matrix",
    "mix_bits",
    "model_class",
    "move_to_answers",
    "move_to_word",
    "named_ticks",
    "names_a_path",
    "naming",
    "next_token_loss",
    "node_slots",
    "output_weights",
    "per_case_scores",
    "perplexity_of",
    "progress",
    "project_by_expert",
    "prompt_text",
    "read_examples",
    "read_sites",
    "read_text",
    "read_variable",
    "record_step",
    "related_sets",
    "render_chat",
    "replaced",
    "runner",
    "same_vocabulary",
    "save_model",
    "say",
    "scaled_weights",
    "schedule",
    "score_task",
    "set_numbers",
    "shareable_names",
    "shared",
    "shared_length",
    "sign_test",
    "site_name",
    "sketch",
    "slot_means",
    "source_name",
    "spaced",
    "spans",
    "sparse_weights",
    "split_kept",
    "success_rate",
    "table",
    "take",
    "text_task",
    "text_windows",
    "to_numpy",
    "to_save",
    "token_activations",
    "token_log_probs",
    "token_ticks",
    "visible",
    "whole_characters",
    "with_tokens",
    "without_autocast",
    "without_hooks",
    "write_json",
]
