"""What the server adds to the model's answer."""

from splitfl.inference.openai_choices import ChatChoice
from splitfl.job.schema import Mask
from splitfl.privacy.masking.masker import Masker
from splitfl.transport.wire import splitfl_pb2 as pb


def masked_ids(folder, question):
    """Those that the server gave, and those that the model then reads in the calls and in their results."""
    message = ChatChoice(0, False).whole(pb.Text(calls=[pb.ToolCall(name="track", arguments="{}")] * 30))["message"]
    given = [call["id"] for call in message["tool_calls"]]
    results = [{"role": "tool", "tool_call_id": id_, "content": "Done."} for id_ in given]
    _, message, *results = Masker(Mask(model=None), folder).mask_json([question, message, *results])
    return given, [call["id"] for call in message["tool_calls"]], [result["tool_call_id"] for result in results]


def test_the_ids_of_calls_get_no_stand_ins(tmp_path):
    given, in_calls, in_results = masked_ids(tmp_path, "Where is order 7?")
    assert given == in_calls == in_results


def test_a_result_keeps_the_id_of_its_call_in_a_chat_about_passwords(tmp_path):
    _, in_calls, in_results = masked_ids(tmp_path, "I forgot my password")
    assert in_calls == in_results
