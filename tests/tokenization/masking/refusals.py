"""Which stock templates refuse which conversations. Any other refusal fails a test."""

from itertools import pairwise

WITHOUT_TOOL_RESULTS = {"cohere", "cohere2", "gemma", "gemma3", "mistral", "mistral_v2", "mistral_v3"}
NEED_NAMED_RESULTS = {"muse_spark", "muse_spark_v2", "muse_spark_v3"}

_ALTERNATING = WITHOUT_TOOL_RESULTS - {"mistral_v2"}
_MISTRAL_V1 = {"mistral_large_4", "mistral_medium_3_5"}
_STRICT_MISTRAL = _MISTRAL_V1 | {"mistral_large_4_v2", "mistral_medium_3_5_v2", "mistral_v2"}
_STRICT_QWEN = {"qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "qwen3_6_v2", "qwen3_8", "qwen3_8_v2"}
_STRICT_GEMMA4 = {"gemma4", "gemma4_v3", "gemma4_v4", "gemma4_v7", "gemma4_v8", "gemma4_v9"}


def may_refuse(name, messages):
    """Whether `messages` hold something that the template `name` is known to refuse."""
    roles = [message["role"] for message in messages]
    speakers = [role for role in roles if role != "system"]
    answers = [message for message in messages if message["role"] == "assistant"]
    calls = [answer for answer in answers if "tool_calls" in answer]
    reasoning_fields = {"reasoning_content", "thinking", "reasoning"}
    known = [
        ("tool" in roles, WITHOUT_TOOL_RESULTS),
        (any(m["role"] == "tool" and "name" not in m for m in messages), NEED_NAMED_RESULTS | _STRICT_GEMMA4),
        (any(len(call["tool_calls"]) > 1 for call in calls), {"llama3_1", "llama3_2"}),
        (any(not call["content"] for call in calls), {"mistral_v2"}),
        (any(call["content"] and call.keys() & reasoning_fields for call in calls), {"gptoss"}),
        (any("<|channel|>" in answer["content"] for answer in answers), {"gptoss"}),
        (any(not answer["content"] and answer not in calls for answer in answers), _STRICT_MISTRAL),
        (speakers[0] == "assistant", _ALTERNATING),
        (roles[0] == "assistant", _MISTRAL_V1),
        (any(first == second for first, second in pairwise(speakers)), _ALTERNATING),
        ("system" in roles, {"gemma", "mistral_v3"}),
        ("system" in roles[1:], {"cohere", "gemma3", "mistral"} | _STRICT_MISTRAL | _STRICT_QWEN),
    ]
    return any(applies and name in templates for applies, templates in known)
