"""The span of a model request, under OpenTelemetry's conventions for generative AI."""

from typing import Any

from opentelemetry.trace import get_current_span
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model

from ratoon.agents.models import members_of

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
"""Where pydantic-ai's name is not that of the conventions."""


def request_span(model: Model) -> tuple[str, dict[str, Any]]:
    first = members_of(model)[0]
    return f"chat {first.model_name}", {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(first.system, first.system),
        "gen_ai.request.model": first.model_name,
    }


def trace_reply(reply: ModelResponse) -> None:
    usage = reply.usage
    attributes = {
        "gen_ai.provider.name": _PROVIDERS.get(reply.provider_name or "", reply.provider_name),  # After a fallback.
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.output_reasoning_tokens or None,
        "gen_ai.response.model": reply.model_name,
        "gen_ai.response.id": reply.provider_response_id,
        "gen_ai.response.finish_reasons": reply.finish_reason and [reply.finish_reason],
    }
    get_current_span().set_attributes({key: value for key, value in attributes.items() if value is not None})
