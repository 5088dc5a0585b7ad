import { createServer } from "node:http";

createServer((request, response) => {
  const numbers = new URL(request.url, "http://localhost").searchParams.getAll("n").map(Number);
  const sum = numbers.reduce((total, number) => total + number, 0);
  response.writeHead(Number.isFinite(sum) ? 200 : 400, { "content-type": "application/json" });
  response.end(JSON.stringify(Number.isFinite(sum) ? { sum } : { error: "every n must be a number" }));
}).listen(Number(process.argv[2]), "127.0.0.1");
