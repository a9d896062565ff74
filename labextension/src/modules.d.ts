declare module "*.css" {
  const text: string;
  export default text;
}
declare module "*.md" {
  const text: string;
  export default text;
}
declare module "worker:code" {
  const text: string;
  export default text;
}
declare const VERSION: string;
