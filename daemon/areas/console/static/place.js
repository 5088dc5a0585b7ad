// Where the user is. All of it is in the address, so Back, reload and a link give the same page.

import { withQuery } from "./api.js";
import { useEffect, useState } from "./html.js";

/** `#PAGE/ID?QUERY` */
export function current() {
  const [, page, id, query] = /^#?([^/?]*)\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { page, id: new URLSearchParams(`id=${id}`).get("id"), query: Object.fromEntries(new URLSearchParams(query)) };
}

export const address = (page, id, query = {}) => withQuery(`#${page}${id ? `/${encodeURIComponent(id)}` : ""}`, query);

/** This page, with part of its query changed. */
export function changed(query) {
  const here = current();
  return address(here.page, here.id, { ...here.query, ...query });
}

export const go = (to) => void (location.hash = to);

export function usePlace() {
  const [place, setPlace] = useState(current);
  useEffect(() => {
    const follow = () => setPlace(current());
    addEventListener("hashchange", follow);
    follow();
    return () => removeEventListener("hashchange", follow);
  }, []);
  return place;
}
