"""Questions, for those who may answer them. This is all that a user sees of another's thread."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ratoon.client.question_status import QuestionStatus
from ratoon.client.service import Page
from ratoon.engine.answering import questions_in
from ratoon.errors import Damaged, InvalidAnswer, NodeNotFound, NotAllowed, ThreadNotFound, UnsupportedValue
from ratoon.server import shapes
from ratoon.server.access import Access
from ratoon.server.files import received
from ratoon.stores.protocol import ThreadInfo, roles_in
from ratoon.values.json.outward import jsonable

_MOST_COUNTED = 100


async def inbox(access: Access, limit: int, before: str | None, only: dict[str, Any]) -> dict[str, Any]:
    page = await _asking(access, limit, await _cursor(access, before), only)
    read = await access.everybodys.inbox(page.threads)
    questions = [
        {**_named(thread), "asked_at": each.at, "question": jsonable(access.redacted(each.question))}
        | {"user": thread.user, "has_thread": access.is_admin or thread.user == access.id}
        for thread, asked in read.asking
        for each in asked
        if only["to"] in (None, to := each.question.to) and access.may_answer(to, is_own=thread.user == access.id)
    ]
    unreadable = [{**_named(thread), "error": access.worded(Damaged(why))} for thread, why in read.unreadable]
    return {"questions": questions, "unreadable": unreadable, "next": page.next}


async def count(access: Access) -> dict[str, Any]:
    """From the threads' rows. A user's thread is read only if some of its questions may be for others."""
    page = await _asking(access, _MOST_COUNTED, None, {"workflow": None, "user": None, "to": None, "labels": {}})
    mixed = {} if access.is_admin else {each.key: each for each in page.threads if _may_be_mixed(each)}
    roles = [
        (each.question.to, thread)
        for thread, asked in (await access.everybodys.inbox([*mixed.values()])).asking
        for each in asked
    ]
    for thread in page.threads:
        if thread.key not in mixed:
            roles += [(next(iter(roles_in(thread.head.addressed)), None), thread)] * thread.head.questions
    total = sum(access.may_answer(to, is_own=thread.user == access.id) for to, thread in roles)
    return {"count": total, "has_more": page.next is not None}


def _may_be_mixed(thread: ThreadInfo) -> bool:
    return bool(thread.head.addressed) and (thread.head.questions > 1 or thread.status != "paused")


def _named(thread: ThreadInfo) -> dict[str, Any]:
    return {"thread_id": thread.thread_id, "workflow": thread.workflow}


async def _asking(access: Access, limit: int, before: ThreadInfo | None, only: dict[str, Any]) -> Page:
    pages = [await access.service.page(limit, before, asking=True, **only)]
    if not (access.is_admin or only["labels"]):  # A match would tell the labels of another's thread.
        roles = [role for role in access.roles if only["to"] in (None, role)]
        pages += [await access.everybodys.page(limit, before, **only | {"to": role}) for role in roles]
    by_key = {thread.key: thread for page in pages for thread in page.threads}
    threads = [by_key[key] for key in sorted(by_key, reverse=True)[:limit]]
    has_more = len(by_key) > limit or any(page.next for page in pages)
    return Page(threads, threads[-1].thread_id if has_more else None)


async def _cursor(access: Access, before: str | None) -> ThreadInfo | None:
    """The last thread of the page before, whose question may have been answered since."""
    if before is None:
        return None
    if access.roles and not await access.has(before):
        with suppress(Damaged):
            loaded = await access.everybodys.load(before, all_turns=True)
            if any(call.asked and call.asked.to in access.roles for call in questions_in(loaded.history).values()):
                return loaded.thread
    return await access.service.info(before)


async def question(access: Access, thread_id: str, question_id: str) -> QuestionStatus:
    if not (is_own := await access.has(thread_id)):
        found = await _addressed_to(access, thread_id, question_id)
    elif own := await access.service.question(thread_id, question_id):
        found = own
    else:
        raise NodeNotFound(f"The thread {thread_id!r} has no question {question_id[:80]!r}.")
    return shown_status(access, found, is_own=is_own)


def shown_status(access: Access, found: QuestionStatus, *, is_own: bool = True) -> QuestionStatus:
    previous = found.previous if found.previous and access.may_answer(found.previous.to, is_own=is_own) else None
    answer = found.answer if access.may_answer(found.question.to) else None
    return replace(found, question=access.redacted(found.question), previous=access.redacted(previous), answer=answer)


async def _addressed_to(access: Access, thread_id: str, question_id: str) -> QuestionStatus:
    with suppress(Damaged, UnsupportedValue):
        found = await access.everybodys.question(thread_id, question_id) if access.roles else None
        if found and found.question.to in access.roles:
            return found
    raise ThreadNotFound(thread_id)


async def answer_own(access: Access, thread_id: str, body: shapes.Answers) -> None:
    by, service = access.answerer(body.by), access.service
    access.check_state(await service.root_of(thread_id), body.state)
    answers, state = await received([body.answers, body.state], partial(access.shown_result, thread_id))
    await service.answer_and_resume(thread_id, answers, state, by=by, check=access.check_answer)


async def answer_anothers(access: Access, thread_id: str, body: shapes.Answers, wait: float) -> dict[str, Any]:
    """Returns the thread's questions that are then open for them."""
    service = access.everybodys
    if not (asked := [(await _addressed_to(access, thread_id, key)).question for key in body.answers]):
        raise ThreadNotFound(thread_id)
    if body.state:
        raise NotAllowed("You may answer this question, but not write to its thread's state.")

    async def shown() -> Any:
        return jsonable(asked)

    by, answers, thread = access.answerer(body.by), await received(body.answers, shown), await service.info(thread_id)
    try:
        await service.answer_and_resume(thread_id, answers, by=by, check=partial(access.check_answer, is_own=False))
    except InvalidAnswer as error:
        raise InvalidAnswer(str(error).partition(" Open: ")[0]) from None  # It lists the ids of others' questions.
    await service.wait_for(thread_id, wait, thread.head.turn)
    read = await service.inbox([await service.info(thread_id)])
    still = [each.question for _, asked in read.asking for each in asked if each.question.to in access.roles]
    return {"thread_id": thread_id, "questions": [jsonable(access.redacted(each)) for each in still]}
