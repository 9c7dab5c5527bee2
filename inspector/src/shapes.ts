// What the API answers, after server/shapes.py and ledger/tree.py. Times are seconds since the epoch.

export const STATUSES = ["running", "paused", "completed", "failed", "cancelled"] as const;
export type Status = (typeof STATUSES)[number] | "interrupted" | "undone";

export interface Schema {
  $ref?: string;
  anyOf?: Schema[];
  oneOf?: Schema[];
  type?: string | string[];
  title?: string;
  description?: string;
  format?: string;
  default?: unknown;
  enum?: unknown[];
  const?: unknown;
  properties?: Record<string, Schema>;
  additionalProperties?: Schema | boolean;
  required?: string[];
  items?: Schema;
  prefixItems?: Schema[];
}
export interface Question {
  id: string;
  path: string;
  message: string | null;
  payload: unknown;
  schema: Schema | null;
  changed: string | null;
  deadline: string | null;
  to: string | null;
}
export interface QuestionStatus {
  question: Question;
  status: "open" | "answered" | "expired" | "cancelled" | "replaced";
  answer: unknown;
  by: string | null;
  at: number | null;
  previous: Question | null;
}
export interface Usage {
  cost: number | null;
  requests: number;
  input_tokens: number;
  output_tokens: number;
}
export interface RunResult {
  thread_id: string;
  status: Status;
  output: unknown;
  state: Record<string, unknown>;
  questions: Question[];
  usage: Usage;
  error: string | null;
  wake_at: string | null;
}
export interface ThreadSummary {
  thread_id: string;
  workflow: string;
  status: Status;
  questions: number;
  tokens: number;
  waits_for: string | null;
  user: string | null;
  labels: Record<string, string>;
  created_at: number;
  updated_at: number;
}
export interface ThreadProgress extends ThreadSummary {
  seq: number;
}
export interface Unreadable {
  thread_id: string;
  error: string;
}
export interface Asking {
  thread_id: string;
  workflow: string;
  asked_at: number;
  user: string | null;
  has_thread: boolean;
  question: Question;
}
export interface GraphNode {
  name: string;
  kind: string;
  description: string | null;
  graph: { nodes: GraphNode[]; edges: { source: string; target: string; route: unknown }[] } | null;
}
export interface Workflow extends GraphNode {
  input_schema: Schema | null;
  needs_input: boolean;
  chats: boolean;
  state_schema: Schema | null;
}
export interface Call {
  id: number;
  parent: number | null;
  name: string;
  run_id: number | string;
  status: Status;
  started_at: number;
  ended_at: number | null;
  spans: [number, number | null][];
  attempts: number;
  fell_back: boolean;
  is_undo: boolean;
  tokens: number;
  via: number[] | null;
  routes: unknown[];
  goto: boolean;
  leaves: boolean;
}
export interface Wait {
  call: number;
  path: string;
  kind: "sleep" | "message" | "queue" | "retry";
  topic: string | null;
  until: number | null;
}
export type Choice = "reuse" | "rerun" | "failed";
export interface Outline {
  workflow: string;
  turn: number;
  turns: number;
  status: Status;
  seq: number;
  calls: Call[];
  failed_call: number | null;
  waits: Wait[];
  forked_from: { thread_id: string; turn: number; path: string } | null;
  choices: Choice[];
}
export interface CallError {
  path: string;
  error_type: string;
  message: string;
  traceback: string;
}
export interface KnownState {
  values: Record<string, unknown>;
  unknown: Record<string, string>;
  summed: string[];
  caveat: string | null;
}
export interface FullCall {
  path: string;
  name: string;
  branch: string | null;
  status: Status;
  started_at: number;
  ended_at: number | null;
  input: unknown;
  output: unknown;
  writes: { key: string; value: unknown; adds: boolean }[];
  error: CallError | null;
  attempts: number;
  question: Question | null;
  until: number | null;
  usage: Usage | null;
  answered_by: string | null;
  answered_at: number | null;
  seconds: number | null;
  attempt_log: { started_at: number; seconds: number; error: CallError | null; is_on_error: boolean }[];
  arguments: Record<string, unknown> | null;
  state: KnownState | null;
  routes: unknown[];
  goto: string[] | null;
  goto_parent: string[] | null;
  is_undo: boolean;
  is_veiled: boolean;
}
export interface ToolUse {
  call: number;
  name: string;
  result: unknown;
  status: Status;
  error: string | null;
  by_hook: boolean;
}
export interface Round {
  call: number;
  status: Status;
  sent: string[] | null;
  input: unknown;
  reply: {
    model_name?: string;
    parts: { part_kind: string; content?: unknown; tool_name?: string; args?: unknown }[];
  } | null;
  error: string | null;
  tools: ToolUse[];
  not_run: Record<string, number>;
}
export interface StreamEvent {
  kind?: string;
  path: string;
  name: string | null;
  data: unknown;
  seq: number;
}
export interface Me {
  id: string | null;
  roles: string[];
  is_admin: boolean;
}
export type ChatItem = { seq: number; by: string; path: string } & (
  | { kind: "reply"; text: string; thinking: string; status: Status; noted_at?: number }
  | { kind: "tool"; name: string; arguments: unknown; result: unknown; status: Status; error: string | null }
  | { kind: "refusal"; name: string; times: number; reason: string | null }
  | { kind: "handoff"; to: string }
  | { kind: "question"; asked: QuestionStatus; is_yours: boolean }
  | { kind: "message"; value: unknown }
);
export interface ChatTurn {
  number: number;
  started_at: number;
  status: Status;
  input: unknown;
  items: ChatItem[];
  usage: Usage;
  error: string | null;
}
export interface Conversation {
  turns: ChatTurn[];
  queued: unknown[];
  seq: number;
}
