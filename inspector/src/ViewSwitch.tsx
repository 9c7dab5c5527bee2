// The links between a thread's two views.
import { threadLink } from "./route";

export const ViewSwitch = ({ id, shown }: { id: string; shown: "chat" | "calls" }) => (
  <nav class="segments" aria-label="View of the thread">
    {(["chat", "calls"] as const).map((view) => (
      <a href={threadLink(id, { view })} aria-current={view === shown}>
        {view}
      </a>
    ))}
  </nav>
);
