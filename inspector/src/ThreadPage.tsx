// One thread, as a chat if its workflow chats, and otherwise as its calls. The address may ask for either.
import { threadUrl } from "./api";
import { Chat } from "./chat/Chat";
import { useLoad } from "./loading";
import { Loading } from "./parts";
import type { ThreadSummary, Workflow } from "./shapes";
import { Thread } from "./thread/Thread";

export function ThreadPage(props: { id: string; params: URLSearchParams; workflows: Workflow[]; onQuestions(): void }) {
  const { params, ...shared } = props;
  const [turn, call] = ["turn", "call"].map((name) => Number(params.get(name)) || undefined);
  const view = turn || call ? "calls" : params.get("view");
  const mayChat = view === "chat" || props.workflows.some((each) => each.chats);
  const { data, error } = useLoad<ThreadSummary>(mayChat ? `${threadUrl(props.id)}/summary` : null);
  if (mayChat && !data && !error)
    return (
      <main class="page">
        <Loading />
      </main>
    );
  const workflow = props.workflows.find((each) => each.name === data?.workflow);
  if (data && (view ? view === "chat" : workflow?.chats))
    return <Chat id={props.id} workflow={workflow} onQuestions={props.onQuestions} />;
  return <Thread {...shared} turn={turn} call={call} opensAsChat={!!workflow?.chats} />;
}
