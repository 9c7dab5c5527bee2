// Questions as cards. New ones go last and closed ones stay, so that no other Approve button slides under the pointer.
import type { ComponentChildren } from "preact";
import { useRef, useState } from "preact/hooks";
import { count } from "../format";
import type { Question } from "../shapes";
import { Card } from "./Card";

export interface Listed {
  thread: string;
  question: Question;
  heading?: ComponentChildren;
}

const askerOf = ({ thread, question }: Listed) => `${thread} ${question.path}`;

/** It shows `most` open questions at first, since one thread can ask thousands. */
export function Cards({ open, most, onAnswered }: { open: Listed[]; most: number; onAnswered(): void }) {
  const cards = useRef(new Map<string, Listed>()).current;
  const [limit, setLimit] = useState(most);
  const [, redraw] = useState({});
  const listed = new Map(open.map((each) => [`${each.thread}/${each.question.id}`, each]));
  const unlisted = [...cards.keys()].filter((key) => !listed.has(key));
  for (const [key, each] of listed) if (!cards.has(key) && cards.size - unlisted.length < limit) cards.set(key, each);
  const left = listed.size + unlisted.length - cards.size;
  const lastAnew = new Map(
    [...cards.values()].flatMap((each, index) => (each.question.changed ? [[askerOf(each), index]] : [])),
  );
  return (
    <>
      {[...cards].map(([key, { heading, ...card }], index) => (
        <Card
          key={key}
          {...card}
          isListed={listed.has(key)}
          isAskedAnew={index < (lastAnew.get(askerOf(card)) ?? 0)}
          onAnswered={onAnswered}
        >
          {heading}
        </Card>
      ))}
      {left > 0 && (
        <button onClick={() => setLimit(limit + most)}>Show more of {count(left, "further question")}</button>
      )}
      {unlisted.length > 0 && (
        <button class="link" onClick={() => (unlisted.forEach((key) => cards.delete(key)), redraw({}))}>
          Clear the closed questions
        </button>
      )}
    </>
  );
}
