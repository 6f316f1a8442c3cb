"""Tool calls in the replies of each form. A generated model makes none, so these are written out."""

from pytest_rig.checks.api.answers import ToolCall
from pytest_rig.checks.api.forms import ANTHROPIC, RESPONSES, tool_schemas

CALL = ToolCall("c1", "open", '{"path": "a"}')


def test_an_anthropic_reply_reads_alike_streamed_and_whole():
    usage = {"input_tokens": 3, "cache_read_input_tokens": 4}
    use = {"type": "tool_use", "id": "c1", "name": "open"}
    blocks = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}, use | {"input": {"path": "a"}}]
    whole = {"content": blocks, "stop_reason": "tool_use", "usage": usage | {"output_tokens": 9}}
    events = [
        {"message": {"content": [], "stop_reason": None, "usage": usage}},
        {"index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"index": 0, "delta": {"thinking": "Hm"}},
        {"index": 1, "delta": {"text": "Yes"}},
        {"index": 2, "content_block": use},
        {"index": 2, "delta": {"partial_json": '{"path"'}},
        {"index": 2, "delta": {"partial_json": ': "a"}'}},
        {"index": 2},
        {"delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 9}},
    ]
    answer = ANTHROPIC.read([whole])
    assert (answer.said, answer.calls, answer.finish, answer.prompt_tokens) == ("HmYes", [CALL], "tool_use", 7)
    assert ANTHROPIC.read(events) == answer


def test_a_response_with_reasoning_and_a_call():
    call = {"type": "function_call", "call_id": "c1", "name": "open", "arguments": CALL.arguments}
    response = {"status": "completed", "output": [{"type": "reasoning", "content": [{"text": "Hm"}]}, call]}
    answer = RESPONSES.read([{"type": "response.created"}, {"response": response}])
    assert (answer.reasoning, answer.content, answer.calls) == ("Hm", "", [CALL])


def test_schemas_are_found_in_each_form():
    schema = {"type": "object"}
    tools = [
        {"function": {"name": "a", "parameters": schema}},
        {"name": "b", "input_schema": schema},
        {"type": "function", "name": "c", "parameters": schema},
    ]
    assert tool_schemas({"tools": tools}) == dict.fromkeys("abc", schema)
