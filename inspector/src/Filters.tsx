// What narrows a list. It is all in the address, so that Back and a link return to it.
import { query } from "./api";
import { navigate } from "./route";
import type { Workflow } from "./shapes";
import { useMe } from "./signIn";

/** The filters as the API takes them. A label counts once its = is typed. */
export function filtersOf(params: URLSearchParams) {
  const given = (name: string) => params.get(name)?.trim() ?? "";
  const label = given("label")
    .split(/\s*,\s*(?=[^,=]+=)/)
    .filter((each) => /^[^=]+=/.test(each));
  return { status: given("status"), search: given("search"), workflow: given("workflow"), user: given("user"), label };
}

export const linkWith = (params: URLSearchParams, changes: Record<string, string>) =>
  (location.hash.split("?")[0] || "#/") + query({ ...Object.fromEntries(params), ...changes });

export function Filters(props: { params: URLSearchParams; workflows: Workflow[]; of: "threads" | "inbox" }) {
  const me = useMe();
  // A role brings others' questions into the inbox. It names their users, but their labels cannot be searched.
  const hasOthers = props.of === "inbox" && me.roles.length > 0;
  const bound = (name: string) => ({
    value: props.params.get(name) ?? "",
    onInput: ({ currentTarget }: { currentTarget: { value: string } }) =>
      navigate("replace", linkWith(props.params, { [name]: currentTarget.value })),
  });
  const names = new Set([...props.workflows.map((each) => each.name), props.params.get("workflow") || []].flat());
  return (
    <search class="filters">
      {props.of === "threads" && (
        <input type="search" aria-label="Search by thread id" placeholder="Search by id  ( / )" {...bound("search")} />
      )}
      <select aria-label="Filter by workflow" {...bound("workflow")}>
        <option value="">All workflows</option>
        {[...names].map((name) => (
          <option value={name}>{name}</option>
        ))}
      </select>
      {(me.is_admin || hasOthers) && <input aria-label="Filter by user" placeholder="User" {...bound("user")} />}
      {(me.is_admin || !hasOthers) && (
        <input aria-label="Filter by label" placeholder="Labels: key=value, …" {...bound("label")} />
      )}
    </search>
  );
}
