// Starts the page's script. The server renders everything, and this only keeps it up to date.
import { handleForms, signInWithLink } from "./forms.js";
import { follow, retryDiff, showTimes } from "./live.js";
import { handleReview } from "./review.js";

handleForms();
handleReview();
showTimes();
setInterval(showTimes, 1000);
addEventListener("hashchange", signInWithLink);
await signInWithLink();
if (document.querySelector("[data-retry]")) setTimeout(() => location.reload(), 5000);
if (document.querySelector("[data-follow]")) await Promise.all([follow(), retryDiff()]);
