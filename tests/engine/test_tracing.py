import asyncio

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ratoon import Agent, RequestInput, RetryConfig, node
from ratoon.testing import ScriptedModel, ToolCall


@pytest.fixture
def spans(monkeypatch):
    """spans(): those that have ended since it was last called."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # The real setter works once per process.

    def take():
        ended = exporter.get_finished_spans()
        exporter.clear()
        return ended

    return take


def lookup(order: int):
    return "shipped"


def test_spans_nest_as_calls_do_and_follow_the_genai_conventions(chain, spans):
    model = ScriptedModel([ToolCall("lookup", {"order": 7}), "It has shipped."])
    chain(Agent("clerk", "Help.", model=model, tools=[lookup])).run("secret")
    ended = spans()
    names = {span.context.span_id: span.name for span in ended}
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in ended] == [
        ("chat scripted", "invoke_agent clerk"),
        ("execute_tool lookup", "invoke_agent clerk"),
        ("chat scripted", "invoke_agent clerk"),
        ("invoke_agent clerk", "w"),
        ("w", None),
    ]
    assert (ended[0].kind, ended[0].attributes["gen_ai.usage.output_tokens"]) == (trace.SpanKind.CLIENT, 1)
    assert ended[1].attributes["gen_ai.tool.call.id"] == model.requests[1].messages[1].tool_calls[0].tool_call_id
    assert not any("secret" in span.to_json() for span in ended)


def test_a_provider_has_the_name_that_the_conventions_give_it(chain, spans):
    class Gemini(ScriptedModel):
        system = "google"

    chain(Agent("clerk", "Help.", model=Gemini(["Hello"]))).run("Hi")
    assert spans()[0].attributes["gen_ai.provider.name"] == "gcp.gemini"


def test_a_pause_is_no_error_and_a_replayed_call_has_no_span(chain, spans):
    @node(rerun_on_resume=True)
    async def parent(ctx):
        await asyncio.gather(*(ctx.run_node(lookup, {"order": n}) for n in range(2)))
        return ctx.resume_inputs.get("ok") or RequestInput(message="Fine?", interrupt_id="ok")

    thread = chain(parent)
    thread.run()
    before = spans()
    assert thread.answer("yes").output == "yes"
    after = spans()
    assert [span.name for span in before] == ["lookup", "lookup", "parent", "w"]
    assert {span.name for span in after} == {"parent", "w"}
    assert all(span.status.is_ok and not span.events for span in before + after)


def test_each_attempt_has_a_span_that_says_how_it_ended(chain, spans):
    chain(node(lambda ctx: 1 / (ctx.attempt_count - 1), name="f", retry_config=RetryConfig(initial_delay=0))).run()
    failed, passed, _ = spans()
    assert (failed.status.is_ok, failed.attributes["error.type"]) == (False, "ZeroDivisionError")
    assert (passed.status.is_ok, passed.attributes["ratoon.attempt"]) == (True, 2)
