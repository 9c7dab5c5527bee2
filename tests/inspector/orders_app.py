"""Workflows whose output tells exactly what a form has sent."""

from datetime import datetime
from decimal import Decimal

from pydantic import BaseModel, Field, SecretStr

from ratoon import Context, Workflow, node


class Numbers(BaseModel):
    price: Decimal = Decimal("1.00")
    weight: float = 1.0
    serial: int = 1
    due: datetime = datetime(2027, 1, 1)


class Size(BaseModel):
    width: float | str = "auto"


class Address(BaseModel):
    city: str = "Cork"
    floor: int | None = 2


class Order(BaseModel):
    note: str = "urgent"
    tags: list[str] = ["new"]
    address: Address = Address(city="Bonn")
    gift: Address | None = None
    extras: list[str] = Field(default_factory=lambda: ["bag"])
    stops: list[Address] = []


class Login(BaseModel):
    key: SecretStr = SecretStr("usual")


def numbers(node_input: Numbers):
    return f"{node_input.price} {node_input.weight} {node_input.serial} {node_input.due:%Y-%m-%d}"


def size(node_input: Size):
    return repr(node_input.width)


def order(node_input: Order):
    return node_input


def login(node_input: Login):
    return node_input.key.get_secret_value()


@node(rerun_on_resume=True)
async def plain(ctx: Context):
    properties = {"size": {"type": "integer", "default": 3}, "note": {"type": "string", "default": "none"}}
    return await ctx.ask("Which?", response_schema={"type": "object", "properties": properties})


def echo(node_input: str):
    return node_input


WORKFLOWS = [Workflow(each.__name__, [("START", each)]) for each in (numbers, size, order, login, echo)] + [plain]
