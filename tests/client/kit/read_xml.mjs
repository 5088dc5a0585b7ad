// For each document on stdin: every element's name, attributes and text, or null if it is ill-formed.
import { readFileSync } from "node:fs";

const { localName, parseXml, textOf, walk } = await import(`${process.argv[2]}/xml.mjs`);

function read(document) {
  try {
    return [...walk(parseXml(document))].map((node) => [localName(`ns:${node.name}`), node.attrs, textOf(node)]);
  } catch (error) {
    if (!/^line \d+, column \d+: /.test(error.message)) throw error;
    return null;
  }
}

console.log(JSON.stringify(JSON.parse(readFileSync(0, "utf8")).map(read)));
