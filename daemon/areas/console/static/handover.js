// A link that is opened in a new tab arrives signed in. The browser gives that tab an empty session storage,
// so the tab in which the link was clicked hands its token over. Only pages of this origin hear the channel.

import { token } from "./api.js";

/** Time enough to pick "Open in new tab" from a menu, and for that tab to load. */
const OFFER_SECONDS = 120;

const tabs = new BroadcastChannel("pinfold.token");
/** The addresses that may have been opened from this tab, each with the time at which its offer ends. */
const offered = new Map();

function offer(event) {
  const address = event.target.closest?.("a")?.href;
  if (!address || (event.type === "click" && !(event.ctrlKey || event.metaKey || event.shiftKey))) return;
  offered.set(address, Date.now() + OFFER_SECONDS * 1000);
}

for (const type of ["click", "auxclick", "contextmenu"]) addEventListener(type, offer);

/** Signing out ends the token's use in every tab, since the user may not remember which have it. */
export const signOutOthers = () => tabs.postMessage({ ended: token.get() });

/** `changed` is called when this tab has got a token from another, or has lost its own. */
export function hearOtherTabs(changed) {
  tabs.onmessage = ({ data: { wanted, address, given, ended } }) => {
    if (token.get() && offered.get(wanted) > Date.now()) tabs.postMessage({ address: wanted, given: token.get() });
    if (!token.get() && address === location.href) token.set(given), changed();
    if (ended && ended === token.get()) token.forget(), changed();
  };
  if (!token.get()) tabs.postMessage({ wanted: location.href });
}
