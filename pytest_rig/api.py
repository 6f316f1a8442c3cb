"""What users import from `pytest_rig`."""

from pytest_rig.checks.api.batching import concurrent_answers
from pytest_rig.checks.api.dialects import anthropic_messages, openai_responses
from pytest_rig.checks.api.embeddings import embeddings
from pytest_rig.checks.api.images import images
from pytest_rig.checks.api.protocol import (
    api_key_enforced,
    bad_requests,
    chat_endings,
    chat_logprobs,
    chat_streaming,
    split_characters,
)
from pytest_rig.checks.api.recital import recited_messages
from pytest_rig.checks.api.replay import replay
from pytest_rig.checks.api.samplers import sampling, sampling_settings
from pytest_rig.checks.api.sessions import agent_session, hang_ups, host_cache
from pytest_rig.checks.api.speculation import speculation
from pytest_rig.checks.api.structure import required_tool_call, structured_output, tool_requests
from pytest_rig.checks.build.feature import feature_evidence, tensor_overrides
from pytest_rig.checks.build.identity import build_identity, own_tests
from pytest_rig.checks.build.kv_types import attention_modes
from pytest_rig.checks.build.modes import launch_mode
from pytest_rig.checks.build.protected_paths import protected_paths
from pytest_rig.checks.cache.depth import answers_at_depth
from pytest_rig.checks.cache.independence import independence
from pytest_rig.checks.cache.multiturn import multiturn
from pytest_rig.checks.cache.recall import plant, recall
from pytest_rig.checks.cache.round_trip import state_round_trip
from pytest_rig.checks.cache.sanity import sanity
from pytest_rig.checks.common.baseline import against_the_baseline
from pytest_rig.checks.common.comparison import Comparison, compare
from pytest_rig.checks.common.composition import composition
from pytest_rig.checks.common.prefill import prefill
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.checks.cost.comparison import cost
from pytest_rig.checks.diff.checks import reply_differences, sampled_differences
from pytest_rig.checks.parity.answers import parity
from pytest_rig.checks.parity.state import state_parity
from pytest_rig.checks.quality.divergence import quality
from pytest_rig.checks.router.router import router_arguments, router_isolation, router_memory, router_routing
from pytest_rig.checks.soak.run import soak
from pytest_rig.checks.speed.comparison import speed
from pytest_rig.checks.speed.sweep import sweep
from pytest_rig.config.bars import Bar, at_least, at_most, near
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, Finding, InputError, Metric, NotApplicable, RequestFailed, RigFault, Verdict
from pytest_rig.hosts.log import Log
from pytest_rig.judge.judge import Judge
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.reply import Reply
from pytest_rig.plan.launch import Launch
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.runtime.rig import Rig, SafetyFloor
from pytest_rig.runtime.server import Server, Worker
from pytest_rig.runtime.standalone import open_rig

__all__ = [
    "Bar",
    "Cause",
    "Comparison",
    "Finding",
    "InputError",
    "Judge",
    "Launch",
    "Log",
    "Measure",
    "Metric",
    "NotApplicable",
    "Reply",
    "RequestFailed",
    "Result",
    "Rig",
    "RigConfig",
    "RigFault",
    "RunRecord",
    "SafetyFloor",
    "Server",
    "TestRecord",
    "Verdict",
    "Worker",
    "against_the_baseline",
    "agent_session",
    "answers_at_depth",
    "anthropic_messages",
    "api_key_enforced",
    "at_least",
    "at_most",
    "attention_modes",
    "bad_requests",
    "build_identity",
    "chat_endings",
    "chat_logprobs",
    "chat_streaming",
    "compare",
    "composition",
    "concurrent_answers",
    "cost",
    "embeddings",
    "feature_evidence",
    "hang_ups",
    "host_cache",
    "images",
    "independence",
    "launch_mode",
    "measures",
    "multiturn",
    "near",
    "open_rig",
    "openai_responses",
    "own_tests",
    "parity",
    "plant",
    "prefill",
    "protected_paths",
    "quality",
    "read_record",
    "recall",
    "recited_messages",
    "replay",
    "reply_differences",
    "required_tool_call",
    "router_arguments",
    "router_isolation",
    "router_memory",
    "router_routing",
    "sampled_differences",
    "sampling",
    "sampling_settings",
    "sanity",
    "scenario",
    "soak",
    "speculation",
    "speed",
    "split_characters",
    "state_parity",
    "state_round_trip",
    "structured_output",
    "sweep",
    "tensor_overrides",
    "tool_requests",
]
