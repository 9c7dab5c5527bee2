// Markdown from a thread. HTML in it stays text, and it makes the browser load nothing.
import { Markdown as Rendered } from "markdown-to-jsx/react";
import type { ComponentChildren } from "preact";
import { isInlineImage, Picture } from "./Picture";

/** Only clear signs count, since rendering would take the stars out of `2*3*4` or `rm **` and join a log's lines. */
export const looksLikeMarkdown = (text: string) =>
  /^(#{1,6} \S|```|[-*] \S.*\n[-*] |1\. \S.*\n2\. |\|? ?:?-{3,}:? ?\|)|(^|\s)\*\*\w[^*\n]*\*\*|\]\((https?|data):/m.test(
    text,
  );

export const Link = ({ href, children }: { href?: string; children?: ComponentChildren }) =>
  /^(https?|mailto):/i.test(href ?? "") ? (
    <a href={href} title={href} target="_blank" rel="noreferrer">
      {children}
    </a>
  ) : (
    <>{children}</>
  );

const Image = ({ src = "", alt = "" }: { src?: string; alt?: string }) =>
  isInlineImage(src) ? <Picture src={src} name={alt} /> : <Link href={src}>Image: {alt || src}</Link>;

const OPTIONS = {
  disableParsingRawHTML: true,
  disableFrontmatter: true,
  forceBlock: true,
  wrapper: null,
  slugify: () => "", // A heading's id could take the place of a control's.
  sanitizer: (url: string) => url, // Link and Image let less through than it would.
  overrides: { a: Link, img: Image },
};

export const Markdown = ({ text }: { text: string }) => (
  <div class="markdown">
    <Rendered options={OPTIONS}>{text}</Rendered>
  </div>
);
