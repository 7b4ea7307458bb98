"""An interpretability workbench for open-weight language models.

    import workbench as wb

    model = wb.load("HuggingFaceTB/SmolLM2-360M-Instruct")
    print(wb.diagnose(model, wb.decimal_cases()))

The names below are the public API. Each loads on first use, so importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from workbench.attacks.defences import Defences as Defences
    from workbench.attacks.defences import compare_defences as compare_defences
    from workbench.attacks.explanation import SuffixExplanation as SuffixExplanation
    from workbench.attacks.explanation import explain_suffix as explain_suffix
    from workbench.attacks.report import SuffixSearch as SuffixSearch
    from workbench.attacks.search import search_suffix as search_suffix
    from workbench.attacks.transfer import SuffixTransfer as SuffixTransfer
    from workbench.attacks.transfer import transfer_suffixes as transfer_suffixes
    from workbench.causal.ablation import ablate as ablate
    from workbench.causal.activations import activations as activations
    from workbench.causal.attribution import Attribution as Attribution
    from workbench.causal.attribution import attribute as attribute
    from workbench.causal.effects import Effects as Effects
    from workbench.causal.effects import effects as effects
    from workbench.causal.patching import Patching as Patching
    from workbench.causal.patching import patch as patch
    from workbench.causal.steering import project_out as project_out
    from workbench.causal.steering import steer as steer
    from workbench.causal.units import Head as Head
    from workbench.causal.units import Neuron as Neuron
    from workbench.core.generation import generate as generate
    from workbench.core.loading import load as load
    from workbench.core.model import Model as Model
    from workbench.core.perplexity import Perplexity as Perplexity
    from workbench.core.perplexity import perplexity as perplexity
    from workbench.core.scoring import Scores as Scores
    from workbench.core.scoring import score as score
    from workbench.display.explorer import Explorer as Explorer
    from workbench.display.explorer import explore as explore
    from workbench.display.figures import plot as plot
    from workbench.errors import WorkbenchError as WorkbenchError
    from workbench.inputs.cases import Case as Case
    from workbench.inputs.cases import chat as chat
    from workbench.inputs.decimals import decimal_cases as decimal_cases
    from workbench.inputs.files import data_path as data_path
    from workbench.inputs.reading import read_cases as read_cases
    from workbench.inputs.splits import Split as Split
    from workbench.inputs.splits import split_cases as split_cases
    from workbench.inputs.text import topics as topics
    from workbench.lineage.camouflage import camouflage as camouflage
    from workbench.lineage.independence import independence as independence
    from workbench.lineage.kinship import Kinship as Kinship
    from workbench.lineage.kinship import kinship as kinship
    from workbench.lineage.report import Independence as Independence
    from workbench.memorization.comparison import Extractions as Extractions
    from workbench.memorization.comparison import compare_extraction as compare_extraction
    from workbench.memorization.extraction import extraction as extraction
    from workbench.memorization.report import Extraction as Extraction
    from workbench.neurons.atlas import Atlas as Atlas
    from workbench.neurons.clustering import Clusters as Clusters
    from workbench.neurons.clustering import cluster as cluster
    from workbench.neurons.concepts import Concept as Concept
    from workbench.neurons.concepts import find_concept as find_concept
    from workbench.neurons.descriptions import Description as Description
    from workbench.neurons.descriptions import Descriptions as Descriptions
    from workbench.neurons.descriptions import describe as describe
    from workbench.neurons.diagnosis import diagnose as diagnose
    from workbench.neurons.edits import EditComparison as EditComparison
    from workbench.neurons.edits import compare_edits as compare_edits
    from workbench.neurons.indexing import atlas as atlas
    from workbench.neurons.repair import Repair as Repair
    from workbench.neurons.report import Diagnosis as Diagnosis
    from workbench.neurons.separation import Separation as Separation
    from workbench.neurons.separation import separation as separation
    from workbench.pruning.comparison import Comparison as Comparison
    from workbench.pruning.comparison import compare as compare
    from workbench.pruning.distillation import Distillation as Distillation
    from workbench.pruning.distillation import distill as distill
    from workbench.pruning.sparsity import Sparsity as Sparsity
    from workbench.pruning.sparsity import sparsify as sparsify
    from workbench.pruning.structured import Pruning as Pruning
    from workbench.pruning.structured import prune as prune

_MODULES = {
    "attacks.defences": ["Defences", "compare_defences"],
    "attacks.explanation": ["SuffixExplanation", "explain_suffix"],
    "attacks.report": ["SuffixSearch"],
    "attacks.search": ["search_suffix"],
    "attacks.transfer": ["SuffixTransfer", "transfer_suffixes"],
    "causal.ablation": ["ablate"],
    "causal.activations": ["activations"],
    "causal.attribution": ["Attribution", "attribute"],
    "causal.effects": ["Effects", "effects"],
    "causal.patching": ["Patching", "patch"],
    "causal.steering": ["project_out", "steer"],
    "causal.units": ["Head", "Neuron"],
    "core.generation": ["generate"],
    "core.loading": ["load"],
    "core.model": ["Model"],
    "core.perplexity": ["Perplexity", "perplexity"],
    "core.scoring": ["Scores", "score"],
    "display.explorer": ["Explorer", "explore"],
    "display.figures": ["plot"],
    "errors": ["WorkbenchError"],
    "inputs.cases": ["Case", "chat"],
    "inputs.decimals": ["decimal_cases"],
    "inputs.files": ["data_path"],
    "inputs.reading": ["read_cases"],
    "inputs.splits": ["Split", "split_cases"],
    "inputs.text": ["topics"],
    "lineage.camouflage": ["camouflage"],
    "lineage.independence": ["independence"],
    "lineage.kinship": ["Kinship", "kinship"],
    "lineage.report": ["Independence"],
    "memorization.comparison": ["Extractions", "compare_extraction"],
    "memorization.extraction": ["extraction"],
    "memorization.report": ["Extraction"],
    "neurons.atlas": ["Atlas"],
    "neurons.clustering": ["Clusters", "cluster"],
    "neurons.concepts": ["Concept", "find_concept"],
    "neurons.descriptions": ["Description", "Descriptions", "describe"],
    "neurons.diagnosis": ["diagnose"],
    "neurons.edits": ["EditComparison", "compare_edits"],
    "neurons.indexing": ["atlas"],
    "neurons.repair": ["Repair"],
    "neurons.report": ["Diagnosis"],
    "neurons.separation": ["Separation", "separation"],
    "pruning.comparison": ["Comparison", "compare"],
    "pruning.distillation": ["Distillation", "distill"],
    "pruning.sparsity": ["Sparsity", "sparsify"],
    "pruning.structured": ["Pruning", "prune"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
